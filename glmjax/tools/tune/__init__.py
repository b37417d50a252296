"""`glmjax tune`: measures tile choices on the GPU at hand, and writes a table that later runs pick up."""
