"""Probes, and the rules by which a candidate's results on them are compared with the reference's."""
