"""Steps that run the finished bundle: choosing skip sets, and warming the drafters' tables."""
