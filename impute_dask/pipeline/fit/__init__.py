"""The passes that come before any fill: the survey, and each step's fit."""
