"""What a model file is and holds, from its headers alone."""
