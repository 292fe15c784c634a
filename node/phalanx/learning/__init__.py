"""What one node learns by itself: its task, its model as a flat vector, and its local step."""
