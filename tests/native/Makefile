# Builds the C++ tests. They need a compiler and nothing else; tests/test_native.py runs them.
#   VARIANT       plain, address (with UBSan), thread, or cuda (conformance on a real GPU)
#   CUDA_INCLUDE  the folder with cuda.h, for the cuda variant

VARIANT ?= plain

OUT := ../../build/native-$(VARIANT)

FLAGS_plain := -O1
FLAGS_address := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
FLAGS_thread := -O1 -g1 -fsanitize=thread
FLAGS_cuda := -O0 -DTORCH_POOL_WITH_CUDA -isystem '$(CUDA_INCLUDE)'
FLAGS := -std=c++20 -Wall -Wextra -pthread -I../../csrc $(FLAGS_$(VARIANT))

vpath %.cpp $(addprefix ../../csrc/,base driver heap pool guard memory pinned share trace)
LAYERS := $(if $(filter cuda,$(VARIANT)),base driver,base driver heap pool guard memory pinned share trace)
PRODUCT := $(notdir $(foreach layer,$(LAYERS),$(wildcard ../../csrc/$(layer)/*.cpp)))
ifeq ($(VARIANT),cuda)
SOURCES := $(PRODUCT) main.cpp conformance_test.cpp
else
SOURCES := $(filter-out cuda_%,$(PRODUCT)) $(wildcard *.cpp)
endif
OBJECTS := $(SOURCES:%.cpp=$(OUT)/%.o)

$(OUT)/tests: $(OBJECTS)
	$(CXX) $(FLAGS) $^ -ldl -o $@

$(OUT)/%.o: %.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -MMD -MP -c $< -o $@

-include $(OBJECTS:.o=.d)
