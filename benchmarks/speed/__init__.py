"""What watching costs, beside other tools. Run: make bench"""
