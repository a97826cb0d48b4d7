"""The compiler's stages in order, and the loops around them."""
