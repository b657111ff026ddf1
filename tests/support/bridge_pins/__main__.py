from support.bridge_pins import CASES, add_missing_pins

for name in add_missing_pins(CASES.values()):
    print("pinned", name)
