"""What `import glmjax` offers."""
