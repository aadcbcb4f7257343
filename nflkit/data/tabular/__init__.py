"""Reading of table files, and their encoding as inputs and labels."""
