# Builds the C++ tests. Building needs a compiler and nothing else; tests/test_native.py runs them.
# The tests of sharing also need `python3` on the PATH when they run, to start the keeper.
#   VARIANT       plain, address (with UBSan), thread, or cuda (conformance on a real GPU)
#   CUDA_INCLUDE  the folder with cuda.h, for the cuda variant

VARIANT ?= plain
MAKEFLAGS += --no-builtin-rules

OUT := ../../build/native-$(VARIANT)
SOURCE := ../../csrc

FLAGS_plain := -O1
FLAGS_address := -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
FLAGS_thread := -Og -g1 -fsanitize=thread
FLAGS_cuda := -O0 -DTORCH_POOL_WITH_CUDA -isystem '$(CUDA_INCLUDE)'
FLAGS := -std=c++20 -Wall -Wextra -pthread -DTORCH_POOL_CHECKED -I$(SOURCE) -I. $(FLAGS_$(VARIANT))

ifeq ($(VARIANT),cuda)
LAYERS := base driver
TESTED := driver
else
LAYERS := $(filter-out driver gate torch python,$(notdir $(wildcard $(SOURCE)/*)))
TESTED := $(patsubst %/,%,$(wildcard */))
endif

# Each folder is compiled as one unit, so that the headers are parsed once and not once a file. The
# sanitized variants are mostly built from scratch, so they join folders too, in units called a+b+c.
ifneq ($(filter address thread,$(VARIANT)),)
LAYERS := $(subst $() ,+,$(LAYERS))
TESTED := $(subst $() ,+,$(filter-out driver,$(TESTED))) driver
endif
OBJECTS := $(LAYERS:%=$(OUT)/layer-%.o) $(TESTED:%=$(OUT)/tests-%.o) $(OUT)/main.o

FILES = $(foreach folder,$(subst +, ,$(2)),$(wildcard $(1)/$(folder)/*.cpp))
JOINED = mkdir -p $(@D) && printf '\043include "%s"\n' $(abspath $(call FILES,$(1),$*)) > $(@:.o=.cc) && \
	$(CXX) $(FLAGS) -MMD -MP -c $(@:.o=.cc) -o $@

$(OUT)/tests: $(OBJECTS)
	$(CXX) $(FLAGS) $^ -ldl -o $@

-include $(OBJECTS:.o=.d)

$(OUT)/main.o: main.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -MMD -MP -c $< -o $@

.SECONDEXPANSION:
$(OUT)/layer-%.o: $$(call FILES,$(SOURCE),$$*) Makefile
	@$(call JOINED,$(SOURCE))

$(OUT)/tests-%.o: $$(call FILES,.,$$*) Makefile
	@$(call JOINED,.)
