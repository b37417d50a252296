"""`glmjax doctor`: builds the kernels for a GPU that is not here, or checks them and the machine on one that is."""
