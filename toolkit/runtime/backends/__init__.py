"""A backend owns one learner's update and the state behind it."""
