#include "cooperation/newcomer.h"

#include "cooperation/rules.h"

namespace torch_pool {

void make_room_for_context(Driver& device) try {
  const StatusFolder folder(device.uuid(), Instant::clock::now);
  const Instant began = Instant::clock::now();
  const auto holders = [&] {
    std::vector<JobStatus> jobs = folder.read().present;
    std::erase_if(jobs, [&](const JobStatus& job) {
      return !takes_part(job, Instant::clock::now()) || job.trim_began >= began;
    });
    return jobs;
  };
  const Bytes wanted = std::min(kCooperation.room_for_contexts,
                                device.traits().capacity / kCooperation.room_for_contexts_part);
  if (holders().empty() || device.free_memory_from_outside().value_or(0) >= wanted) return;
  for (const JobStatus& job : holders()) folder.ask_to_trim(job.id);
  while (!holders().empty() && Instant::clock::now() - began < kCooperation.time_to_release) {
    std::this_thread::sleep_for(kCooperation.poll_late);
  }
} catch (const Error&) {
  return;  // The job hears of an unusable folder when it tries to join.
}

}  // namespace torch_pool
