"""The tensor IR: index algebra, definitions element by element, and the tile that a kernel gives them."""
