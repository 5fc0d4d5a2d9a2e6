"""All file access: reading the input, writing data and models, and committing the output."""
