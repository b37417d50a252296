# As tp8, but each GPU holds an eighth of the routed experts whole, and not an eighth of every expert.
format_version: 1
mesh:
  tp: 8
axes:
  heads: tp
  mlp: tp
  experts: tp
  vocab: tp
  index_queries: tp
  prompt_tokens: tp
