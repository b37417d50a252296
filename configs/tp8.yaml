# Tensor parallelism over 8 GPUs. The indexer, the router and the paged caches are whole on each.
format_version: 1
mesh:
  tp: 8
axes:
  heads: tp          # attention and KDA heads
  mlp: tp            # the width of the dense MLPs
  expert_mlp: tp     # the width of each routed and shared expert
  vocab: tp          # the embedding and the output head
  index_queries: tp  # the tokens that the indexer scores for, in steps with a prompt
  prompt_tokens: tp  # attention, the norms and the router, in steps with a long enough prompt
