"""Models, data and runs on S3."""
