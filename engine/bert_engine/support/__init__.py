"""What every part needs: errors, config validation, whole files, locks and progress."""
