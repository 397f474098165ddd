"""Running a fit or a transform over any input. Estimators and torch modules both call this."""
