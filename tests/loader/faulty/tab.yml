steps:
	- run: make
