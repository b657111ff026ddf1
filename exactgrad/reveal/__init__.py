"""How a black-box sum or dot product adds: the library behind `exactgrad reveal`."""
