"""The correction of averages by weighted residuals, which removes the bias of the model."""
