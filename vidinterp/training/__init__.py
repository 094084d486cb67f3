"""The training loop, the job around it, and classifier fine-tuning."""
