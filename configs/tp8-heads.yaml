# As tp8, but prompts too are split by head. They are slower, and each GPU holds fewer weights and more cache.
format_version: 1
mesh:
  tp: 8
axes:
  heads: tp
  mlp: tp
  expert_mlp: tp
  vocab: tp
  index_queries: tp
