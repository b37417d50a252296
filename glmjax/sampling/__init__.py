"""How a request asks to be sampled, and the sampler."""
