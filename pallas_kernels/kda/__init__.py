"""Kimi Delta Attention: a gated delta rule, with a short convolution in front. For each head and token,

    S <- S diag(decay);  u = beta (v - S k);  S <- S + u k^T;  output = S q

`reference` says that in JAX. `recurrent` runs it a token at a time, for decoding, and `chunked` as matrix products.
"""
