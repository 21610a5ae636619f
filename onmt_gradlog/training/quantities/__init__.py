"""What is recorded of a step. Each quantity is one class that receives the events of a step."""
