"""Works out peaks, their origins and verdicts from a recording."""
