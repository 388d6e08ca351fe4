"""What the summaries, figures and pages of all the questions share."""
