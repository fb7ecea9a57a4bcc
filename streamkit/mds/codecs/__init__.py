"""The codecs, which turn the values of one type of column into bytes and back."""
