"""`glmjax convert`."""
