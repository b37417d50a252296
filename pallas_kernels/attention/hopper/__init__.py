"""`sparse_mla` in Gluon, for sm_90 alone. A tile rule asks for it with `specialized: 1`.

A program has three warpgroups. One turns each block of 64 keys into weights. The other two gather the keys and mix the
values, half of the columns each. The tensor cores would idle during a block's softmax, so that is when the block before
it is mixed. Plain Triton can neither give warpgroups different work nor order it so.
"""
