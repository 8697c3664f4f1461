"""Speech to text: from a sound file to its spectrogram, and from that to segments, a request for each window."""
