VPATH = ../c
CFLAGS = -O2

program: $(patsubst ../c/%.c,%.o,$(wildcard ../c/*.c))
	$(CC) -o $@ $^
