"""Speaks a reply: its text goes, a sentence at a time, through a decoder to codes and through a codec to sound."""
