"""What the built-in studies show a model, and how they read its answers: drawn layouts, and COCO photographs."""
