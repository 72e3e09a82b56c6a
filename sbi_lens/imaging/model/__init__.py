"""What a lens is made of, and how it is rendered."""
