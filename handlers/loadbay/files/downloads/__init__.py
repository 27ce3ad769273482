"""Where entries and their files come from: configs that are edited, repositories and URLs."""
