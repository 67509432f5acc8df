"""Run folders and files on S3, or at any other fsspec URL. Imports no TensorFlow."""
