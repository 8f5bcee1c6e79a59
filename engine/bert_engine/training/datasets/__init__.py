"""What a run trains and validates on."""
