"""From text, images and embeddings to a prompt, and from ids back to text."""
