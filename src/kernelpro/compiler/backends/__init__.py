"""One `Backend` for each kernel language and kind of chip."""
