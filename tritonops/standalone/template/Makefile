# Needs a C++17 compiler and cuda.h. The driver is loaded when the program runs, so it builds without a GPU.
CUDA_HOME ?= /usr/local/cuda
CUDA_INCLUDE ?= $(CUDA_HOME)/include
CXXFLAGS ?= -O1 -Wall -Wextra
COMPILE = $(CXX) -std=c++17 -fPIC -I"$(CUDA_INCLUDE)" $(CPPFLAGS) $(CXXFLAGS)

.PHONY: all clean
all: model libmodel.so

model.o: model.cpp model.h driver.h plan.h $(wildcard *.cubin)
	$(COMPILE) -c model.cpp -o $@

model: main.cpp model.o
	$(COMPILE) $^ -o $@ $(LDFLAGS) -ldl

libmodel.so: model.o
	$(COMPILE) -shared $^ -o $@ $(LDFLAGS) -ldl

clean:
	rm -f model model.o libmodel.so
