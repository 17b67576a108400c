// Two pools stand for two processes. The pages still travel through the socket.

#include <array>

#include "rig.h"
#include "share/imports.h"
#include "share/share_server.h"

namespace torch_pool::testing {
namespace {

struct Pair {
  struct Sent {
    std::string handle;
    Bytes offset = 0;
  };

  Sent send(Range block) {
    const Share share = sender.pool.exports().share(block.start).value_or(Share{});
    return {handle_for(sender.pool, share, [&] { return server->path(); }).encode(),
            block.start - share.memory.start};
  }
  std::shared_ptr<void> open(const Sent& sent) { return imports.open(receiver.pool, sent.handle); }

  Rig sender{kGiB, {.page_size = 2 * kMiB}};
  Rig receiver{kGiB};
  Imports imports;
  std::unique_ptr<ShareServer> server =
      std::make_unique<ShareServer>([this](int) { return &sender.pool; });
};

TEST(a_receiver_maps_only_the_pages_of_the_block) {
  Pair pair;
  pair.sender.use(21 * kMiB);
  const Range block = pair.sender.use(300 * kMiB);
  pair.sender.use(50 * kMiB);
  pair.sender.device->fill(kMain, {block.start + (block.size - 1), 1}, 7);
  pair.sender.device->synchronize();
  const Pair::Sent sent = pair.send(block);
  std::shared_ptr<void> base = pair.open(sent);
  EXPECT(pair.open(sent) == base);
  EXPECT_EQ(pair.receiver.device->resources(), 2 * 151 + 1);

  const Address there = from_pointer<Address>(base.get()) + sent.offset;
  EXPECT_EQ(byte_on(*pair.receiver.device, there + (block.size - 1)), 7);
  pair.receiver.device->fill(kMain, {there, 1}, 9);
  base.reset();
  EXPECT_EQ(byte_on(*pair.sender.device, block.start), 9);
  EXPECT_EQ(pair.receiver.device->resources(), 0);
}

TEST(a_handle_dies_with_its_block_and_its_sender) {
  Pair pair;
  const Range block = pair.sender.use(kMiB);
  const Pair::Sent first = pair.send(block);
  pair.sender.free(block);
  const Range again = pair.sender.use(kMiB);
  const Pair::Sent second = pair.send(again);
  EXPECT(again.start == block.start && second.handle != first.handle);
  EXPECT_THROWS(Error, pair.open(first), "has freed the tensor");
  const std::filesystem::path folder = std::filesystem::path(pair.server->path()).parent_path();
  EXPECT(std::filesystem::status(folder).permissions() == std::filesystem::perms::owner_all);
  pair.server.reset();
  EXPECT_THROWS(Error, pair.open(second), "has exited");
  EXPECT(!std::filesystem::exists(folder) && pair.receiver.device->resources() == 0);
}

TEST(handles_of_other_allocators_are_refused) {
  Pair pair;
  const std::string ours = pair.send(pair.sender.use(kMiB)).handle;
  EXPECT_THROWS(Error, pair.open({std::string(66, '\2')}), "does not run torch_pool");
  EXPECT_THROWS(Error, pair.open({ours.substr(0, 20)}), "damaged");
  EXPECT(!pair.sender.pool.exports().share(Address{4096}));
}

TEST(a_failed_import_leaves_nothing_mapped) {
  Pair pair;
  const Pair::Sent sent = pair.send(pair.sender.use(6 * kMiB));
  for (int doomed = 0; doomed < 16; ++doomed) {
    int calls = 0;
    pair.receiver.device->set_saboteur([&](std::string_view) {
      if (calls++ == doomed) throw DriverError("injected");
    });
    std::ignore = message_of<Error>([&] { return pair.open(sent); });
    pair.receiver.device->set_saboteur({});
    EXPECT(calls > doomed && pair.open(sent) != nullptr);
    EXPECT_EQ(pair.receiver.device->resources(), 0);
  }
}

TEST(dropping_a_received_tensor_does_not_destroy_a_capture) {
  Pair pair;
  const Pair::Sent sent = pair.send(pair.sender.use(kMiB));
  std::shared_ptr<void> base = pair.open(sent);
  Capture capture(pair.receiver, {1, 0});
  base.reset();
  EXPECT(capture.end());
  pair.open(sent);
  EXPECT_EQ(pair.receiver.device->resources(), 0);
}

TEST(a_miss_first_collects_what_receivers_let_go_of) {
  Range shared;
  Pool* self = nullptr;
  Pool pool(std::make_shared<SimDriver>(device_of(kGiB)), {},
            {.collect_shared = [&] { self->free(shared.start); }});
  self = &pool;
  shared = pool.allocate({600 * kMiB}).block;
  EXPECT(pool.exports().share(shared.start));
  EXPECT(pool.allocate({600 * kMiB}).block.start == shared.start);
}

}  // namespace
}  // namespace torch_pool::testing
