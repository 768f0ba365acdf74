"""Which line loses the digits of a result?"""
