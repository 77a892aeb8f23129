# Builds the emulator as stand-ins for NVIDIA's three libraries: make -C this-folder OUT=absolute-folder
# A process that has loaded all three by path gets them whenever it asks for those names.
# Each is renamed into place, since several test processes may build at once.

all: $(OUT)/libcuda.so.1 $(OUT)/libnvrtc.so.12 $(OUT)/libcublas.so.12

$(OUT)/libcuda.so.1: blocks.cpp driver.cpp compiler.cpp blas.cpp device.h emulator.h Makefile
	mkdir -p $(OUT)
	$(CXX) -std=c++17 -O2 -Wall -Werror -U_FORTIFY_SOURCE -shared -fPIC -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic \
	    -DSOURCES='"$(CURDIR)"' -DOUT='"$(OUT)"' -DCXX='"$(CXX)"' $(filter %.cpp,$^) -o $@.$$$$ && mv $@.$$$$ $@

$(OUT)/%.so.12: $(OUT)/libcuda.so.1
	$(CXX) -shared -Wl,-soname,$(@F) -Wl,--no-as-needed $< -o $@.$$$$ && mv $@.$$$$ $@
