"""`glmjax plan`."""
