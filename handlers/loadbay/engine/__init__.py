"""One worker's models, behind `engine.Engine`. It knows no frontend."""
