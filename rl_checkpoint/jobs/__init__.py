"""What every job on a store needs: finding a stored call again, and saving on a timer."""
