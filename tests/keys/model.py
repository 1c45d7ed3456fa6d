"""The key functions' hash in Python's own integers."""


def fmix64(bits):
    bits %= 2**64
    for multiplier in 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53:
        bits = (bits ^ bits >> 33) * multiplier % 2**64
    return bits ^ bits >> 33


def signed(bits):
    return bits - 2**64 * (bits >= 2**63)
