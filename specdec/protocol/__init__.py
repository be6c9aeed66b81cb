"""What ingress, the router and the workers say to each other. It holds no tensor and imports no model."""
