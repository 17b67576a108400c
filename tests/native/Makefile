# Builds the C++ tests. They need a compiler and nothing else; tests/test_native.py runs them.
#   VARIANT       plain, address (with UBSan), thread, or cuda (conformance on a real GPU)
#   CUDA_INCLUDE  the folder with cuda.h, for the cuda variant

VARIANT ?= plain
MAKEFLAGS += --no-builtin-rules

OUT := ../../build/native-$(VARIANT)
SOURCE := ../../csrc

FLAGS_plain := -O1
FLAGS_address := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
FLAGS_thread := -O1 -g1 -fsanitize=thread
FLAGS_cuda := -O0 -DTORCH_POOL_WITH_CUDA -isystem '$(CUDA_INCLUDE)'
FLAGS := -std=c++20 -Wall -Wextra -pthread -DTORCH_POOL_CHECKED -I$(SOURCE) -I. $(FLAGS_$(VARIANT))

ifeq ($(VARIANT),cuda)
LAYERS := base driver
TESTED := driver
else
LAYERS := $(filter-out driver torch python,$(notdir $(wildcard $(SOURCE)/*)))
TESTED := $(patsubst %/,%,$(wildcard */))
endif
OBJECTS := $(LAYERS:%=$(OUT)/layer-%.o) $(TESTED:%=$(OUT)/tests-%.o) $(OUT)/main.o

# Each folder is compiled as one unit, so that the headers are parsed once and not once a file.
JOINED = mkdir -p $(@D) && printf '\043include "%s"\n' $(abspath $(wildcard $(1)/*.cpp)) > $(@:.o=.cc) && \
	$(CXX) $(FLAGS) -MMD -MP -c $(@:.o=.cc) -o $@

$(OUT)/tests: $(OBJECTS)
	$(CXX) $(FLAGS) $^ -ldl -o $@

-include $(OBJECTS:.o=.d)

$(OUT)/main.o: main.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -MMD -MP -c $< -o $@

.SECONDEXPANSION:
$(OUT)/layer-%.o: $$(wildcard $(SOURCE)/%/*.cpp) Makefile
	@$(call JOINED,$(SOURCE)/$*)

$(OUT)/tests-%.o: $$(wildcard %/*.cpp) Makefile
	@$(call JOINED,$*)
