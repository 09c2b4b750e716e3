"""From a trained run to use: predictions and exports."""
